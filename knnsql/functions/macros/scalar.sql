-- One macro takes a row or up to 16 features, and k. With overloads, DuckDB would often take k for `model`.
CREATE OR REPLACE TEMP MACRO $macro(f1, $later_parameters, k := $absent, model := NULL) AS cast_to_type(
    $udf(
        knn__handle(knn__choice(model), $function, model),
        replace(concat_ws($separator, knn__name(f1), $later_names), $separator || alias($absent), '')
            || $separator || replace(alias(k), alias($absent), ''),
        knn__given(struct_pack(f1 := f1, $later_arguments, k := k), model)
    )$field,
    json_transform('null', knn__result_type($session, txid_current(), $function, model))
);
