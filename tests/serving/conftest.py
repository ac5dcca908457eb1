import pytest
from served import fitted

from support import MODELS


@pytest.fixture
def fit(request):
    """The fit that `served.each_fit` names."""
    name, form = request.param
    return fitted(MODELS[name], form)
