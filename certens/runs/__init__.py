"""Certifications that live in a folder: their settings, records, shards and tables."""
