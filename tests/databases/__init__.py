"""The policy inside an app's own PostgreSQL database."""
