"""Topologies and engines: requests in, results out."""
