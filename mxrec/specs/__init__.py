"""What describes a table and its contents in plain values and NumPy, without TensorFlow."""
