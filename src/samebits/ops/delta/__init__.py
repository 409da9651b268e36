"""`delta_rule`, and the gate that follows gated attention."""
