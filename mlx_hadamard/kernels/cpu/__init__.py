"""The Linux CPU back end. Its C sources are in `src/`."""
