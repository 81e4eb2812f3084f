def in_older_syntax(text: str) -> str:
    return text
