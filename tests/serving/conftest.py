import pytest

from support.served import MODELS, fitted


@pytest.fixture
def fit(request):
    """The fit that `served.each_fit` names."""
    name, form = request.param
    return fitted(MODELS[name], form)
