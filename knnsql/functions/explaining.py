"""knn_explain."""

from knnsql.functions.scalars import RESULT_TYPES, add_scalar, id_type, label_type
from knnsql.functions.session import Pin
from knnsql.model import explanation
from knnsql.store.quoting import identifier


def _type(prediction: str, label: str, id: str, features: str) -> str:
    voter = (
        f"rank BIGINT, id {id}, label {label}, distance DOUBLE, vote DOUBLE, "
        f"features {features}, parts MAP(VARCHAR, DOUBLE)"
    )
    return f"STRUCT(prediction {prediction}, votes MAP({label}, DOUBLE), voter_count BIGINT, voters STRUCT({voter})[])"


def _result_type(pin: Pin) -> str:
    features = ", ".join(
        f"{identifier(feature.name)} {explanation.raw_type(feature, pin.loader.types[feature.name])}"
        for feature in pin.definition.features
    )
    prediction = label_type(pin) if pin.definition.options.task == "classify" else "DOUBLE"
    return _type(prediction, label_type(pin), id_type(pin), f"STRUCT({features})")


# A UDF has one type for every model, and DuckDB casts its result to that. So a struct of any features passes as a
# VARIANT, and the struct of parts becomes a map.
add_scalar("explain", _type("VARCHAR", "VARCHAR", "VARCHAR", "VARIANT"), explanation.explain)
RESULT_TYPES["explain"] = _result_type
