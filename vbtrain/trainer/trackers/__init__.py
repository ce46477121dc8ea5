"""Trackers also receive the rows of metrics.jsonl. They are TensorBoard, Weights & Biases and MLflow."""
