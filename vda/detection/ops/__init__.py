"""Batched box operations. Outputs have fixed shapes, which avoids host-device synchronization."""
