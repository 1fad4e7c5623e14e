"""Which names are URLs, and which of those a user has allowed."""


def urls_in(*given: object) -> list[str]:
    """Returns the URLs among names, or lists of names, that the user has given."""
    lists = (each if isinstance(each, list | tuple) else [each] for each in given)
    return [name for names in lists for name in names if isinstance(name, str) and "://" in name]
