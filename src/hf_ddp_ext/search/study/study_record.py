"""What we record about a study as a whole, in its system attribute "hf_ddp_ext"."""

from typing import Any

import optuna

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.recovery import FORMAT_VERSION

_RECORD = "hf_ddp_ext"


def record_of_study(study: optuna.Study) -> dict[str, Any]:
    return dict(compat.study_attrs(study).get(_RECORD, {}))


def note_on_study(study: optuna.Study, **facts: object) -> None:
    compat.set_study_attr(study, _RECORD, record_of_study(study) | {"version": FORMAT_VERSION, **facts})
