"""The live page of `--serve`, with its status, detections, health check and metrics."""
