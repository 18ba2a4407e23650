"""What `doctor` reports: the installation, and each kernel against the reference."""
