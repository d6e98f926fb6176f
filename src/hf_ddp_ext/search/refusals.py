"""The errors with which a search stops rather than give a wrong answer."""


class SearchRefused(ValueError):
    """The search cannot give a true result. It ends the search whatever `catch` says."""


class StudyRefused(SearchRefused):
    """The call does not fit its study. The trial that found this out is not at fault, and runs again later."""
