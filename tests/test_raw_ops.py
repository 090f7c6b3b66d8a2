"""The compiled ops trust none of their inputs, as any graph can feed them."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mxrec.backends.index import create_inputs
from mxrec.config.table_spec import ON_FULL, InitialValues, ShardSpec
from mxrec.runtime.native import ops
from tests.driver import run_fails
from tests.environment import ROOT

RETIRED = set(re.findall(r'{"(Mxrec\w+)"', (ROOT / "cpp/ops/retired_ops.cc").read_text()))
# See servers/test_ops.py.
ON_SERVERS = ("pack_messages", "unpack_messages", "require_access", "has_access", "call_shard")
OPS = sorted(
    name[len("mxrec_") :]
    for name in dir(ops)
    if name.startswith("mxrec_") and not name.endswith("_eager_fallback")
    if not name.startswith("mxrec_cached_")  # See table/test_cached_ops.py.
    if name[len("mxrec_") :] not in ON_SERVERS
    if name.title().replace("_", "") not in RETIRED
)
ON_SETS = {
    *("lookup_tables", "read_tables", "update_tables", "gather_state", "scatter_state"),
    *("uncounted_lookup_tables", "shard_sizes", "warn_of_skew"),
}
NOT_ON_A_TABLE = {
    *("common_time", "read_flag", "raise_flag", "create_shard", "unique", "exchange", "watch"),
    *("device_reserve", "device_bags", "keep_stream", "search_matrix"),
    *(name for name in OPS if name.startswith("expand")),
}
TABLE_OPS = [name for name in OPS if name not in NOT_ON_A_TABLE]
# Inputs that are lists, which get one tensor here.
LISTS = ("contexts", "gradients", "tensors", "handles", "requests", "lookups", "states", "inverses")
REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.FailedPreconditionError,
    tf.errors.ResourceExhaustedError,
)
WILD = {
    "int64": [-1, -3, 0, 9, 2**31, 2**40, 2**63 - 1, -(2**63)],
    "int32": [-1, -3, 0, 9, 2**20, 2**31 - 1, -(2**31)],
    "float32": [np.nan, -np.inf, -1],
    "uint8": [0, 255],
}

DIM, CAPACITY = 2, 8
IDS, NONE, SPLITS = np.int64([5, 6, 5, 7]), np.int64([]), np.int64([0, 1, 4])
BATCH = {"ids": IDS, "counts": np.int64([1, 1, 2, 1]), "padding_id": NONE}
MOMENT = {"now": np.int64([100]), "wall_clock": NONE}
EXPANSION = {
    "rows": np.ones((3, DIM), np.float32),
    "inverses": np.int32([0, 1, 0, 2]),
    "splits": SPLITS,
    "weights": np.ones(4, np.float32),
}
GRADIENT = np.ones((2, DIM), np.float32)
SEARCH = {"queries": GRADIENT, "k": np.int32(3), "max_norm": np.float32(1)}


def text(string):
    return np.frombuffer(string.encode(), np.uint8)


SPEC = ShardSpec("raw", DIM, CAPACITY, 4, 0, 10, "lru", 0.0, InitialValues("block"))


def settings(store):
    return {**create_inputs(SPEC, store), "block": np.float32([1, 2])}


class Rig:
    """Runs ops on fed inputs of unknown shape, and knows a valid call of each."""

    def __init__(self):
        self.sess = tf.Session(graph=tf.Graph())
        self._built = {}
        with self.sess.graph.as_default():
            self.native = self._keep(ops.mxrec_create_shard(**settings("host")))
            self.other = self._keep(ops.mxrec_create_shard(**settings("host")))
            self.device = self._keep(ops.mxrec_create_shard(**settings("device")))

    def _keep(self, handle):
        variable = tf.Variable(np.int64(0), use_resource=True)
        self.sess.run(variable.assign(handle, read_value=False))
        return self.sess.run(variable)

    def run(self, name, inputs):
        if name not in self._built:
            with self.sess.graph.as_default():
                fed = {key: tf.placeholder(value.dtype) for key, value in inputs.items()}
                lists = LISTS + (("rows",) if name == "scatter_state" else ())
                lists += tuple(EXPANSION) if name.startswith("expand") else ()
                arguments = {key: [value] if key in lists else value for key, value in fed.items()}
                if name == "unique":
                    arguments["N"] = 1
                outputs = getattr(ops, "mxrec_" + name)(**arguments)
                # A fetched handle could keep its table alive.
                self._built[name] = fed, outputs.op if name == "create_shard" else outputs
        fed, outputs = self._built[name]
        return self.sess.run(outputs, {fed[key]: value for key, value in inputs.items()})

    def call(self, name, **changes):
        valid = self.valid(name)
        if "handle" in changes and name in ON_SETS:
            changes["handles"] = changes.pop("handle")
        changes = {key: np.asarray(value, valid[key].dtype) for key, value in changes.items()}
        return self.run(name, {**valid, **changes})

    def valid(self, name):
        inputs = self._inputs(name)
        if name not in TABLE_OPS:
            return inputs
        on_device = name.startswith("device") or name == "plan_settle"
        key = "handles" if name in ON_SETS else "handle"
        return {key: self.device if on_device else self.native, **inputs}

    def _inputs(self, name):
        rule = {"rule": text("sgd"), "first_state": np.float32([])}
        hyper, padded = {"hyper": np.float32([0.5])}, {"padded": np.int64(1)}
        layouts = {"forms": np.int64([[1, 0]]), "rule": text("sgd"), "first_states": np.float32([])}
        request = {"forms": np.zeros((1, 4), np.int64), "requests": IDS}
        rows = np.ones((4, DIM), np.float32)
        if name in ("plan_collect", "plan_context"):
            return {"serial": self.call("plan_submit")}
        if name == "plan_read":
            plan = self.call("plan_collect")
            return {"context": plan.context, "clearings": plan.clearings}
        if name == "plan_settle":
            self.call("plan_submit", handle=self.device)
            return {"step_log": np.zeros(293, np.int64)}
        if name in ("update_tables", "sum_gradients", "gather_state"):
            (context,) = self.call("lookup_tables").contexts
            inputs = {
                "update_tables": dict(layouts, **hyper, runs=np.int64(1), contexts=context),
                "sum_gradients": {
                    "runs": np.int64(2),
                    "least_ids": np.int64(0),
                    "contexts": context,
                },
                "gather_state": dict(layouts, runs=np.int64(1), lookups=context),
            }[name]
            return dict(inputs, gradients=rows)
        if name == "scatter_state":
            inputs = self.valid("gather_state")
            found = self.run("gather_state", inputs)
            own = {key: getattr(found, key)[0] for key in ("contexts", "rows", "states")}
            return dict(layouts, due=found.due, lookups=inputs["lookups"], **own)
        if name == "device_end_step":
            context = self.call("device_locate_lookup").context
            return dict(rule, context=context, nonfinite=np.int64(0))
        if name == "device_locate_update":
            return dict(rule, contexts=self.call("device_locate_lookup").context, **hyper, **padded)
        if name == "device_end_update":
            plan = self.call("device_locate_update")
            return {"pending": plan.pending, "targets": plan.slots, "written": plan.slots}
        if name in ("device_end_upsert", "device_end_weights"):
            return {"pending": self.call("device_locate_upsert").pending}
        if name.startswith("expand"):
            return EXPANSION if name == "expand_unique" else dict(EXPANSION, gradients=GRADIENT)
        return {
            "create_shard": settings("host"),
            "lookup_tables": dict(request, **MOMENT),
            "read_tables": request,
            "uncounted_lookup_tables": request,
            "sample": {"bits": IDS, "power": np.float32(0.5)},
            "search": SEARCH,
            "search_matrix": dict(SEARCH, ids=IDS, rows=rows),
            "device_uncounted_locate_lookup": dict(BATCH, **padded),
            "warn_of_skew": {"sizes": np.int64([3, 4])},
            "unique": dict(request, owners=np.int64(2)),
            "expect": {"rule": text("adagrad"), "first_state": np.ones(DIM, np.float32)},
            "upsert": {"ids": IDS, "rows": rows},
            "upsert_weights": {"ids": IDS, "rows": rows},
            "read_flag": {"flag": np.int64(-1)},
            "raise_flag": {"flag": np.int64(2**50)},
            "keep_stream": {"stream": np.int64(5)},
            "plan_submit": dict(
                BATCH,
                **MOMENT,
                stream=np.int64(-5),
                wanted=np.int64(1),
                bounds=np.int64([-1, -1]),
                step_log=NONE,
            ),
            "common_time": {"times": IDS},
            "remove": {"ids": IDS},
            "describe": {"ids": IDS},
            "most_used": {"k": np.int64(2)},
            "evict": {"now": np.int64([200])},
            "device_reserve": {"what": text("x"), "shape": IDS, "host_bytes": np.int64(64)},
            "device_bags": {"splits": SPLITS, "positions": np.int64(4)},
            "device_locate_lookup": dict(BATCH, **padded, **MOMENT),
            "device_locate_read": dict(BATCH, **padded),
            "device_locate_upsert": {"ids": IDS},
        }.get(name, {})

    def assert_tables_are_whole(self):
        for handle in (self.native, self.device):
            self.call("clear", handle=handle)
        ids = np.arange(CAPACITY)
        rows = np.arange(CAPACITY * DIM).reshape(CAPACITY, DIM)
        self.call("upsert", ids=ids, rows=rows)
        np.testing.assert_array_equal(self.call("read_tables", requests=ids), [rows])
        assert sorted(self.call("device_locate_upsert", ids=ids).targets) == list(range(CAPACITY))


@pytest.fixture(scope="module")
def shared_rig():
    rig = Rig()
    yield rig
    rig.sess.close()


@pytest.fixture
def rig(shared_rig):
    """The rig, with empty tables."""
    for handle in (shared_rig.native, shared_rig.device):
        shared_rig.run("clear", {"handle": handle})
    return shared_rig


def distortions(value):
    """The array in other shapes, then with one wild element at a time."""
    flat = value.ravel()
    longer = np.append(flat, np.ones(1, value.dtype))
    yield from (flat[:0], longer[0], flat[:-1], longer, np.tile(flat, 3), flat[None], flat[:, None])
    yield from (np.zeros(shape, value.dtype) for shape in [(0, 2**20), (2**20, 0), (0, DIM)])
    for wild in WILD[value.dtype.name]:
        yield np.full_like(longer if flat.size == 0 else value, wild)
        for place in range(flat.size):
            changed = flat.copy()
            changed[place] = wild
            yield changed.reshape(value.shape)


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("exchange", "watch")])
def test_a_distorted_input_is_served_or_refused_and_breaks_nothing(rig, name):
    valid = rig.valid(name)
    rig.run(name, valid)
    refused = 0
    for key, value in valid.items():
        for distorted in distortions(value):
            try:
                rig.run(name, {**valid, key: distorted})
            except REFUSALS:
                refused += 1
    assert refused
    rig.assert_tables_are_whole()


@pytest.fixture(scope="module")
def stale_handles():
    closed = Rig()
    closed.sess.close()
    return [closed.native, closed.device, np.int64(0), np.int64(-1)]


@pytest.mark.parametrize("name", TABLE_OPS)
def test_a_stale_handle_is_refused(rig, stale_handles, name):
    for handle in stale_handles:
        with run_fails(tf.errors.FailedPreconditionError, f"handle {handle}"):
            rig.call(name, handle=handle)


@pytest.mark.parametrize(
    "name", ["lookup_tables", "read_tables", "upsert", "export", "update_tables"]
)
def test_a_native_op_refuses_a_device_table(rig, name):
    with run_fails(tf.errors.FailedPreconditionError, "device"):
        rig.call(name, handle=rig.device)


def test_a_device_op_refuses_a_native_table(rig):
    with run_fails(tf.errors.FailedPreconditionError, "back end"):
        rig.call("device_locate_lookup", handle=rig.native)


@pytest.mark.parametrize("policy", ON_FULL)
def test_the_core_knows_each_policy(rig, policy):
    with rig.sess.graph.as_default():
        handle = rig._keep(ops.mxrec_create_shard(**{**settings("host"), "on_full": text(policy)}))
    (rows,) = rig.call("lookup_tables", handle=handle).rows
    np.testing.assert_array_equal(rows, [[1, 2]] * len(IDS))


@pytest.mark.parametrize(
    "name, key, value, message",
    [
        ("create_shard", "dim", [DIM, DIM], "dim must be a scalar"),
        ("create_shard", "capacity", 0, "capacity must be from 1"),
        ("create_shard", "on_full", text("guess"), "no policy"),
        ("create_shard", "block", [1, 2, 3], "initializer"),
        ("lookup_tables", "forms", [[1, 0, 0, 0]], "fewer"),
        ("device_locate_lookup", "counts", [1, 1], "counts"),
        ("device_locate_lookup", "counts", [1, -1, 1, 1], "counts"),
        ("upsert", "rows", np.ones((3, DIM)), "shape"),
        ("upsert", "rows", np.ones((4, DIM + 1)), "shape"),
        ("update_tables", "rule", text("guess"), "rule"),
        ("update_tables", "hyper", [], "hyperparameters"),
        ("update_tables", "hyper", [np.nan], "finite"),
        ("update_tables", "hyper", [0.5, 0], "ordinal"),
        ("update_tables", "forms", [[1, 1]], "first_states"),
        ("update_tables", "contexts", np.zeros(27), "context"),
        ("update_tables", "gradients", np.ones((2, DIM)), "shape"),
        ("scatter_state", "rows", np.ones((1, DIM)), "as many rows"),
        ("unique", "owners", 0, "owners"),
        ("unique", "owners", 2**40, "owners"),
        ("expand_unique", "inverses", [0, 1, 3, 0], "row 3"),
        ("expand_unique", "weights", [1], "weights"),
        ("expand_unique", "splits", [0, 5], "splits"),
        ("expand_unique", "splits", [0, 2**40, 4], "splits"),
        ("expand_unique", "splits", [-1, 4], "splits"),
        ("expand_unique_rows_gradient", "inverses", [0, 1, 3, 0], "row 3"),
        ("expand_unique_weights_gradient", "gradients", np.ones((1, DIM)), "shape"),
        ("device_bags", "positions", 2**40, "ids"),
        ("device_locate_update", "contexts", [], "context"),
        ("device_end_update", "written", [0], "writes"),
        ("device_end_upsert", "pending", [0, CAPACITY + 5, 0], "slot"),
    ],
)
def test_a_refusal_names_its_cause(rig, name, key, value, message):
    with run_fails(tf.errors.InvalidArgumentError, message):
        rig.call(name, **{key: value})


def test_a_context_is_good_only_for_its_own_table(rig):
    with run_fails(tf.errors.InvalidArgumentError, "another table"):
        rig.call("update_tables", handle=rig.other)


def test_a_context_that_names_a_slot_past_the_end_is_refused(rig):
    context = rig.call("lookup_tables").contexts[0].copy()
    context[-2 * len(IDS)] = CAPACITY  # The slots and their generations end it.
    with run_fails(tf.errors.InvalidArgumentError, "context"):
        rig.call("update_tables", contexts=context)


def test_an_exchange_with_no_other_rank_is_refused(rig):
    inputs = {
        "label": text("lonely"),
        "signature": text(""),
        "agreed": NONE,
        "serial": np.int64(-1),
        "sizes": np.int64([4]),
        "split_count": np.int64(1),
        "tensors": IDS,
    }
    with run_fails(tf.errors.FailedPreconditionError, "ranks"):
        rig.run("exchange", inputs)


def test_watching_passes_rows_of_any_shape_through(rig):
    with rig.sess.graph.as_default():
        rows = tf.placeholder(tf.float32)
        watched = ops.mxrec_watch(rows, [tf.constant(IDS)], key=-1)
    for distorted in distortions(GRADIENT):
        np.testing.assert_array_equal(rig.sess.run(watched, {rows: distorted}), distorted)
