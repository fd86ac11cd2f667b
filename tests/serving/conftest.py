"""The camera pipeline's fixtures, which the tests of several cameras also use."""

from tests.video.conftest import (  # noqa: F401
    clear_video,
    contrast_sensitive_model,
    disable_training,
    stub_model,
    untrained_model,
)
