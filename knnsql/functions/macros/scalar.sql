-- What every overload of knn_$function comes to.
CREATE OR REPLACE TEMP MACRO knn__as_$function(arguments, names, k, model) AS knn__typed(
    knn__$function(knn__token(model), names, k, arguments), model, '$function'
);
