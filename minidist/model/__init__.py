"""One decoder, the table of architectures that it serves, and the loader. It knows nothing of requests."""
