"""The API that makes messages."""
