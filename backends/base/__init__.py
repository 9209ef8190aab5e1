"""The contract between devstreams and a backend."""
