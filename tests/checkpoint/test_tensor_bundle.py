"""Without TensorFlow, its checkpoints give the numbers that were saved, or an error."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mxrec.format.tensor_bundle import TensorBundle


def test_it_reads_what_tensorflow_wrote_and_notices_any_damage(graph, tmp_path):
    random = np.random.RandomState(0)
    values = {f"layer_{n}/kernel": np.float32(random.randn(n % 3, 2)) for n in range(20)}
    values.update({"a scalar": np.int64(-(2**40)), "flägs": np.array([True, False])})
    values.update(half=np.float16([0.5, 3]), tall=random.randn(9000, 2), wide=random.randn(2, 130))
    whole = [name for name in values if name not in ("tall", "wide")]
    tall, wide, prefix = values["tall"], values["wide"], str(tmp_path / "model")
    shards = [
        [*((name, "", values[name]) for name in whole), ("text", "", "no number")],
        [("tall", "9000 2 0,8500:-", tall[:8500]), ("wide", "2 130 0,2:64,66", wide[:, 64:])],
        [("tall", "9000 2 8500,500:-", tall[8500:]), ("wide", "2 130 0,2:0,64", wide[:, :64])],
    ]
    parts = [f"{prefix}_{number}" for number in range(3)]
    with tf.Session() as sess:
        for part, (names, slices, tensors) in zip(parts, (zip(*shard) for shard in shards)):
            tensors = list(map(tf.constant, tensors))
            sess.run(
                tf.raw_ops.SaveV2(
                    prefix=part, tensor_names=names, shape_and_slices=slices, tensors=tensors
                )
            )
        with pytest.raises(ValueError, match='only some partitions of "tall"'):
            TensorBundle(parts[1]).read(["tall"])
        sess.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)
        )

    def check():
        found = TensorBundle(prefix).read(values)
        for name, value in values.items():
            assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
            np.testing.assert_array_equal(found[name], value)

    check()
    bundle = TensorBundle(prefix)
    assert bundle.entry("absent") is None and bundle.entry("text").dtype == "another type"
    files = sorted(tmp_path.iterdir())
    assert len(files) == 4
    for file in files:
        sound = file.read_bytes()
        for damaged in (b"", sound[:100], bytes([sound[0] ^ 1]) + sound[1:], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"{file.name} is (truncated|missing)"):
                check()
        file.write_bytes(sound)
