"""The working tree against released commits. Hashes depend on the processor, so both run on this machine."""
