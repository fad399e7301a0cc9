"""The error that every layer raises for invalid input, and plain wording for pydantic's validation errors."""

from pydantic_core import ErrorDetails


class InputError(ValueError):
    """The user's input cannot be used. The message is one line that names the cause, and is safe to show."""


def describe_validation_error(problem: ErrorDetails) -> str:
    """Reword pydantic's error for one field. The value is left out, because it may be a secret."""
    match problem["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden":
            return "is not a known setting"
        case "model_type" | "dict_type" | "model_attributes_type":
            return "must be a set of `name: value` pairs"
        case "list_type":
            return "must be a list"
        case "string_type":
            return "must be a single value"
        case "int_parsing" | "int_from_float" | "int_type":
            return "must be a whole number"
        case "float_parsing" | "float_type":
            return "must be a number"
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
