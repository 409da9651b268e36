"""The gated delta rule: see `delta_args`."""
