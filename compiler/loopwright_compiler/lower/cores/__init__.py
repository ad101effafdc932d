"""Tensor cores: tiles dealt out to teams, and the products that they run."""
