"""`camix export`: a trained model as one ONNX file, which runs without JAX."""

import argparse
import importlib.util
import json
import logging
import math
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import camix
from camix.errors import InputError
from camix.files import OutputFiles
from camix.metrics.scores import average_logs, log_softmax
from camix.models.ensemble import Variables
from camix.posthoc import Temperature
from camix.posthoc.calibrator import Scaling
from camix.runs.model import Model
from camix.runtime.progress import say
from camix.tools.calibration.calibration import ORIGIN_COLUMN, Calibration
from camix.tools.predict.classifier import CalibratedRun, Classifier, load
from camix.trained import Trained, views_for

OPSET = 21
TOLERANCE = 1e-4  # Between the file's probabilities and `predict`'s.
_VALUES_TRIED = 2**20
LARGEST_BYTES = 2**31 - 2**24  # A protocol buffer holds under 2 GiB.


def export_command(args: argparse.Namespace) -> None:
    """`camix export`."""
    outputs = OutputFiles("export", args.force)
    outputs.check(args.out, args.calibration)
    _check_can_export()
    calibration = Calibration.load(args.calibration) if args.calibration else None
    content = _to_onnx(load(args.workdir), calibration, args.scaled)
    outputs.write(args.out, content)
    say(f"Wrote {args.out} ({len(content) / 1e6:,.1f} MB)")


def _check_can_export() -> None:
    """Refuses at once if the converter is missing, or cannot run beside this JAX."""
    remedy = "In the checkout: pip install '.[export]'"
    if not importlib.util.find_spec("jax2onnx"):
        raise InputError(f"Exporting needs the [export] extra. {remedy}")
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        raise InputError(
            f"The converter needs flax.nnx, which fails beside JAX {jax.__version__} ({error}). "
            f"The [export] extra installs versions that fit. {remedy}"
        ) from error


def _to_onnx(classifier: Classifier, calibration: Calibration | None, scaled: bool | None) -> bytes:
    """The file's contents. It gives the probabilities of `predict`, or of `decide`."""
    import jax2onnx

    run = classifier.calibrated(calibration, scaled)
    model, is_scaled = run.model, classifier.is_scaled(scaled, calibration)
    shape, dtype = model.framing.shape, np.dtype("uint8" if model.encoder else model.info.dtype)
    try:
        # Traced for one example and then mapped, so that a backbone may count its rows.
        one = jax.make_jaxpr(_probabilities(run))(np.zeros(shape, dtype))
    except flax.errors.InvalidRngError:
        raise InputError(
            "This model draws random numbers as it predicts, as MC-Dropout does, so no file could "
            "give the same answers. Train it with another ensemble.method, such as batch."
        ) from None
    if (size := sum(np.asarray(x).nbytes for x in one.consts)) > LARGEST_BYTES:
        raise InputError(f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2.")

    batched = jax.vmap(lambda x: jax.core.eval_jaxpr(one.jaxpr, one.consts, x)[0])
    for talker in ("jax2onnx", "onnx_ir"):  # They warn of each shape that they leave unannotated.
        logging.getLogger(talker).setLevel(logging.ERROR)
    try:
        exported = jax2onnx.to_onnx(
            batched,
            [jax.ShapeDtypeStruct(("N", *shape), dtype)],
            model_name="camix",
            opset=OPSET,
            input_names=["inputs"],
            output_names=["probabilities"],
        )
    except NotImplementedError as error:
        raise InputError(f"This model has an operation that cannot be exported: {error}") from error
    metadata = {
        "class_names": json.dumps(model.info.class_names),
        "camix": camix.__version__,
        ORIGIN_COLUMN: str(run.origin if calibration else classifier.origin(is_scaled)),
        "temperature": json.dumps(classifier.temperature if is_scaled else 1.0),
    }
    if len(shape) == 3:
        metadata["resize"] = json.dumps(_resizing(model))
    if calibration:
        metadata["calibration"] = calibration.to_json()
    for key, value in metadata.items():
        exported.metadata_props.add(key=key, value=value)
    content = exported.SerializeToString()
    _check_agrees(content, batched, run, dtype)
    return content


def _check_agrees(content: bytes, function: Callable, run: CalibratedRun, dtype: np.dtype) -> None:
    """The converter has been known to mistranslate an operation without a word."""
    import onnxruntime

    model, info, generator = run.model, run.model.info, np.random.default_rng(0)
    count = min(max(_VALUES_TRIED // math.prod(model.framing.shape), 4), 256)
    shape = (count, *model.framing.shape)
    if dtype == np.uint8:
        inputs = generator.integers(0, 256, shape, np.uint8)
    else:
        inputs = generator.normal(info.mean, info.std, shape).astype(dtype)
    (found,) = onnxruntime.InferenceSession(content).run(None, {"inputs": inputs})
    with jax.default_matmul_precision("float32"):
        difference = np.abs(found - function(inputs)).max()
    if not difference < TOLERANCE:
        cause = "The converter mistranslated it: write any layers of your own in another way."
        if run.calibration.method == "isotonic":
            cause = "Isotonic steps magnify rounding: calibrate with --method=vector instead."
        raise InputError(
            f"The exported model's probabilities are off by {difference:.2g} on random inputs, and "
            f"{TOLERANCE:g} is allowed. Nothing was written. {cause}"
        )


def _probabilities(run: CalibratedRun) -> Callable:
    """The function from one input, in the data's own units, to its probabilities `[K]`."""
    model, calibration, encoder = run.model, run.calibration, run.model.encoder
    frozen = encoder and encoder.model.variables(encoder.framing.shape[0])
    if not isinstance(calibration.calibrator, Scaling):
        raise InputError("Only the built-in calibrators can be exported. Leave out --calibration.")
    steps: list[Any] = [Temperature(run.classifier.temperature)] * run.is_scaled
    steps += filter(None, [calibration.calibrator, calibration.correction])
    permutation = np.eye(len(run.order), dtype=np.float32)[:, run.order]
    is_in_order = (run.order == np.arange(len(run.order))).all()

    def logits(x: jax.Array, trained: Trained, variables: Variables) -> Any:
        network = trained.model
        views, weights = views_for(network.preprocess(x), trained.predictor.test_time)
        copies = (jnp.stack([views[i]] * network.members(train=False)) for i in range(len(weights)))
        each = (network.outputs(variables, own).logits for own in copies)
        return sum(weight * own for weight, own in zip(weights, each, strict=True))

    def probabilities(example: jax.Array) -> jax.Array:
        x = example[None].astype(jnp.float32)
        x = encoder.network()(frozen, x) if encoder else x
        members = [logits(x, *each) for each in model.trained.sets()]
        found = average_logs(log_softmax(jnp.concatenate(members) if members[1:] else members[0]))
        found = found if is_in_order else found @ permutation
        for step in steps:
            found = step.scale(log_softmax(found))
        probs = jax.nn.softmax(found)[0]
        return probs if is_in_order else probs @ permutation.T

    return probabilities


def _resizing(model: Model) -> dict[str, Any]:
    """How to make an input from a picture. examples/onnx_predict.py has the same as code."""
    (height, width, channels), share, pixel_range, resize = model.framing
    rule: dict[str, Any] = {"height": height, "width": width, "channels": channels}
    rule["filter"] = Image.Resampling(resize.resample if resize else 2).name.lower()
    if not resize:
        rule |= {"rule": "crop_then_resize", "central_share": share}
    elif resize.side:
        rule |= {"rule": "resize_then_crop", "shorter_side": resize.side}
        rule["margin"] = "round_half_to_even" if resize.rounds_margin else "round_down"
    else:
        rule["rule"] = "stretch"
    return rule | {"range_of_16_bit_pixels": pixel_range}
