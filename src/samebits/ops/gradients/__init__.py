"""The ops' backward passes. A forward pass has the op's own bits, and a gradient is outside the contract."""
