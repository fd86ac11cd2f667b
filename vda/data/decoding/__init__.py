"""Video decoding with FFmpeg (PyAV), used by both the frame sources and the dataset formats."""
