"""`lrsched.dialects.detect_trainer` was released, so it keeps working."""

import pytest

from lrsched import ScheduleError
from lrsched.dialects import detect_trainer


def test_it_names_the_trainer_even_where_the_schedule_lacks_a_total():
    with pytest.deprecated_call():
        assert detect_trainer({"lr_scheduler_type": "cosine"}) == "transformers"
    with pytest.deprecated_call(), pytest.raises(ScheduleError, match="no keys that tell"):
        detect_trainer({"seed": 0})
