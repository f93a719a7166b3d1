"""The operations that assume no model: fold, map and ingest."""
