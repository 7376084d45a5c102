"""Certifications that live in a folder: their settings, storage, shards and cluster jobs."""
