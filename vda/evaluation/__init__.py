"""Detection and tracking metrics, label-free checks and dataset inspection."""
