"""`attention`, `append_kv` and `merge_states`."""
