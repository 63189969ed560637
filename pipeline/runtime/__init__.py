"""The threads that turn an epoch's steps into items."""
