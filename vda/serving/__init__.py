"""Many cameras at once: their scheduler, the live page and its endpoints, and Ray clusters."""
