"""`delta_rule`: its checks, its schedule and its launches."""
