"""Forms that rewrite a traced model's convolutions."""
