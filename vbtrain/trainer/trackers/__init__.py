"""Where the rows of metrics.jsonl are also sent: TensorBoard, Weights & Biases and MLflow."""
