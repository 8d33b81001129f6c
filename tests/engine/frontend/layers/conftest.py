import mindspore as ms
import pytest


@pytest.fixture(autouse=True, scope="module")
def blocking_kernels(request):
    """Tiny kernels run several times faster unqueued. The tests of late errors need the queue."""
    ms.set_context(pynative_synchronize=not request.module.__name__.endswith("boundaries"))
    yield
    ms.set_context(pynative_synchronize=False)
