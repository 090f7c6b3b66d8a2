"""A server of TensorFlow Serving's predict API on loopback, built on its published protos.

It is no TensorFlow Serving. It keeps that one's documented rules for requests, and the default
limits on their size of gRPC and of nginx, which are lower than its own.
"""

import base64
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

NAME, VERSION, LABEL = "ranker", 7, "stable"


class Refusal(Exception):
    """Its arguments are a `grpc.StatusCode` and a message."""


class Server(prediction_service_pb2_grpc.PredictionServiceServicer):
    """`before` is called ahead of each request. With `batching`, each shares a padded batch."""

    def __init__(self, path, batching=False):
        self.batching, self.before, self._sess = batching, lambda request: None, None
        self.load(path)
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}/{NAME}"
        self._grpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.model = self
        self.rest_url = f"http://127.0.0.1:{self._http.server_port}/v1/models/{NAME}"
        threading.Thread(target=self._http.serve_forever, args=[0.01]).start()

    def load(self, path):
        """As after a restart, or when a new version has arrived."""
        sess = tf.Session(graph=tf.Graph())
        with sess.graph.as_default():
            self._signatures = tf.saved_model.load(sess, ["serve"], str(path)).signature_def
        self._sess = sess

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()
        self._sess.close()

    def answer(self, request):
        """The outputs by name for a `PredictRequest`."""
        self.before(request)
        spec = request.model_spec
        is_known = spec.version.value in (0, VERSION) and spec.version_label in ("", LABEL)
        if spec.name != NAME or not is_known:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: {spec.name}")
        key = spec.signature_name or "serving_default"
        if key not in self._signatures:
            message = f'Serving signature key "{key}" not found.'
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, message)
        signature = self._signatures[key]
        assert signature.method_name == "tensorflow/serving/predict"
        assert set(request.inputs) == set(signature.inputs)
        feeds, copies = {}, 2 if self.batching else 1
        for name, info in signature.inputs.items():
            assert request.inputs[name].dtype == info.dtype
            value = tf.make_ndarray(request.inputs[name])
            feeds[info.name] = np.concatenate([value] * copies)
        outputs = self._sess.run({k: info.name for k, info in signature.outputs.items()}, feeds)
        assert all(len(output) == copies * len(value) for output in outputs.values())
        return {name: output[: len(value)] for name, output in outputs.items()}

    def predict(self, ids):
        request = predict_pb2.PredictRequest(model_spec={"name": NAME})
        request.inputs["ids"].CopyFrom(tf.make_tensor_proto(ids))
        return self.answer(request)

    def Predict(self, request, context):
        try:
            outputs = self.answer(request)
        except Refusal as refusal:
            context.abort(*refusal.args)
        tensors = {name: tf.make_tensor_proto(output) for name, output in outputs.items()}
        if self.batching:  # Also stands for a server that serializes tensors as content.
            (text,) = tensors["answer"].string_val
            length = [len(text)] if len(text) < 128 else [len(text) % 128 + 128, len(text) // 128]
            tensors["answer"].ClearField("string_val")
            tensors["answer"].tensor_content = bytes(length) + text
        return predict_pb2.PredictResponse(model_spec=request.model_spec, outputs=tensors)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert len(body) < 10**6
        form = r"/v1/models/([^/:]+)(?:/versions/(\d+)|/labels/(\w+))?:predict"
        (name, version, label), fields = re.fullmatch(form, self.path).groups(), json.loads(body)
        assert fields.keys() == {"signature_name", "inputs"}
        spec = {"name": name, "signature_name": fields["signature_name"], "version_label": label}
        request = predict_pb2.PredictRequest(model_spec=spec)
        if version:
            request.model_spec.version.value = int(version)
        for key, values in fields["inputs"].items():
            strings = np.array([base64.b64decode(value["b64"]) for value in values], object)
            request.inputs[key].CopyFrom(tf.make_tensor_proto(strings))
        try:
            outputs = {k: v.tolist() for k, v in self.server.model.answer(request).items()}
            status, reply = 200, {"outputs": outputs if len(outputs) > 1 else outputs.popitem()[1]}
        except Refusal as refusal:
            status, reply = 400, {"error": refusal.args[1]}
        text = json.dumps(reply, default=bytes.decode).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass
