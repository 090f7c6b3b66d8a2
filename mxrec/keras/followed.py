"""The dense weights of a Keras model's updatable export, and where checkpoints have them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mxrec.keras import dense_weights
from mxrec.keras.proxy import proxy_of
from mxrec.serving import dense
from mxrec.serving.dense_layout import KERAS, DenseLayout, Weight
from mxrec.serving.frozen import FrozenTable
from mxrec.serving.rewiring import Body


class FollowedWeights(dense.DenseWeights):
    """Those that `serve`, a trace of the model, reads."""

    def __init__(self, model: Any, serve: Any, tables: Sequence[FrozenTable]) -> None:
        function = serve.function_def
        self._function_name = function.signature.name
        others = [variable for table in tables for variable in table.variables.values()]
        others += [weight for weight in model.weights if proxy_of(weight)]
        variables = {id(variable.handle): variable for variable in serve.variables}
        for variable in others:
            variables.pop(id(variable.handle), None)
        # What a function has captured comes last among its arguments.
        captured = zip(reversed(function.signature.input_arg), reversed(serve.captured_inputs))
        read = {arg.name: variables[id(each)] for arg, each in captured if id(each) in variables}
        edges, obstacles = dense.followed(Body(function), serve.graph.as_graph_def().library, read)

        own = dense_weights.dense_weights(model)
        places = {id(weight.handle): number for number, weight in enumerate(own)}
        obstacles += [
            f'the variable "{read[name].name}" is not among the model\'s weights, so no checkpoint '
            "has it; make it with add_weight"
            for name in edges
            if id(read[name].handle) not in places
        ]
        numbers = [] if obstacles else [places[id(read[name].handle)] for name in edges]
        described = dense_weights.describe(model)
        models = [(described, numbers)]
        # The model that is trained may be another one, which shares these weights.
        saved = list(filter(None, (dense_weights.remembered(own[number]) for number in numbers)))
        if len(saved) == len(numbers) and len({id(each.model) for each in saved}) == 1:
            trained = saved[0].model, [each.number for each in saved]
            models[:0] = [] if trained in models else [trained]
        weights = [
            Weight(
                described[number][0],
                edge.dtype.name,
                edge.shape.as_list(),
                [f"model.{positions[index]}" for _, positions in models],
            )
            for index, (number, edge) in enumerate(zip(numbers, edges.values()))
        ]
        layout = DenseLayout(KERAS, weights, obstacles, [each for each, _ in models])
        super().__init__(layout, edges)

    def rewire_saved(self, path: str) -> None:
        """Changes the trace in the SavedModel, as TensorFlow lets no function be changed before."""
        file = Path(path, "saved_model.pb")
        saved = SavedModel.FromString(file.read_bytes())
        library = saved.meta_graphs[0].graph_def.library
        (function,) = (f for f in library.function if f.signature.name == self._function_name)
        if self.rewire(Body(function), library):
            file.write_bytes(saved.SerializeToString(deterministic=True))
