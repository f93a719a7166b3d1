"""The public functions that work on any job: submitting, following, loading and exporting."""
