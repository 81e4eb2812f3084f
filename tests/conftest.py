import pytest
from scratch_project import Project


@pytest.fixture
def project(pytester):
    return Project(pytester.path)
