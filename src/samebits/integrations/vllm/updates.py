"""How new values reach a model that has packed or quantised matrices in our formats."""

from typing import Any

from vllm.model_executor.model_loader.reload.lifecycle import weight_update_active

from samebits.integrations.vllm.packed_parameter import TURN_OFF


def guard_updates(model: Any) -> None:
    """Leave vLLM's layerwise reload as the only way to load weights.

    It loads a layer into new tensors, has the layer's method process them, and copies the results over the
    old parameters. The other ways write the checkpoint's bytes straight into parameters that are now gone.
    """
    # vLLM reloads a model directly only if it has this record of the checkpoint's layout.
    vars(model).pop("_ckpt_param_names", None)
    load_weights = model.load_weights

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not weight_update_active():
            raise RuntimeError(
                "load_weights cannot write weights that samebits has packed or holds quantised; call the "
                f"worker's reload_weights instead, or {TURN_OFF}"
            )
        return load_weights(*args, **kwargs)

    model.load_weights = guarded
