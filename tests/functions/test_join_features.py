"""What knn_join compares when it is not told, and how it treats coordinates."""

import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small import column, one, refused

JOIN = "knn_join('homes', 'shops'{})"
SHOPS = [("north", 60.1, 24.0), ("east", 60.0, 24.15), ("far", 63.0, 24.5)]
GRID = [("first", 4000500, 500000), ("b", 4000000, 503000), ("c", 4000100, 440000), ("d", 4000300, 560000)]
EAST = ("east", pytest.approx(8.34, abs=0.005))
WGS_84 = {"type": "GeographicCRS", "name": "WGS 84", "id": {"authority": "EPSG", "code": 4326}}
UTM = {"type": "ProjectedCRS", "name": "UTM zone 35N", "id": {"authority": "EPSG", "code": 32635}}


def tables(con, names, homes=((60, 24),), shops=SHOPS, shop_names=None):
    con.execute(f"CREATE OR REPLACE TABLE homes AS FROM (VALUES {str(list(homes))[1:-1]}) t({names})")
    con.execute(f"CREATE OR REPLACE TABLE shops AS FROM (VALUES {str(shops)[1:-1]}) t(shop, {shop_names or names})")


def nearest(con, options=""):
    return one(con, f"neighbor_shop, distance FROM {JOIN.format(options and ', ' + options)}")


def test_three_axes_are_offered_together(con):
    tables(con, "x, y, z", homes=[(0, 0, 0)], shops=[("a", 1, 2, 3), ("b", 3, 1, 2)])
    refused(con, f"FROM {JOIN.format('')}", "features := ['x', 'y', 'z']")


def test_names_are_compared_beside_categories(con):
    con.execute("CREATE TABLE t AS SELECT 'Company ' || i AS name, 'City ' || i % 2 AS city FROM range(1, 26) t(i)")
    assert one(con, "count_if(name = neighbor_name AND distance = 0) FROM knn_join('FROM t', 't')") == 25


@pytest.mark.parametrize("name", ["'Company ' || i", "1000 + i"])
def test_identifiers_beside_numbers_need_features(con, name):
    con.execute(f"CREATE TABLE t AS SELECT i AS row_id, {name} AS name, i % 7 AS size FROM range(25) t(i)")
    refused(con, "FROM knn_join('t', 't')", "'name', 'size'", "features := ['size']", "features := ['name']")
    assert one(con, "count_if(size = neighbor_size) FROM knn_join('t', 't', exclude := ['name'])") == 25


@pytest.mark.parametrize(
    "names",
    ["纬度,经度", "Широта,Долгота", "lat1,lon1", "gpslat,gpslon", "GPS緯度,GPS経度", "latitud,longitud", "LAT,LNG"],
)
def test_degrees_are_known_by_name(con, names):
    tables(con, names)
    assert nearest(con) == EAST
    assert nearest(con, f"{names.split(',')[::-1]}, metric := 'haversine'") == EAST


@pytest.mark.parametrize(
    "names",
    [
        "Geogr. Breite,Geogr. Länge",
        "Szerokość geograficzna,Długość geograficzna",
        "Zeměpisná šířka,Zeměpisná délka",
        "ΓΕΩΓΡΑΦΙΚΟ ΠΛΑΤΟΣ,ΓΕΩΓΡΑΦΙΚΟ ΜΗΚΟΣ",
        "Γεωγραφικό πλάτος,Γεωγραφικό μήκος",
        "Leveysaste,Pituusaste",
        "Breddegrad,Længdegrad",
        "קו רוחב,קו אורך",
        "عرض جغرافیایی,طول جغرافیایی",
    ],
)
def test_degrees_are_known_in_more_languages(con, names):
    tables(con, ",".join(f'"{name}"' for name in names.split(",")))
    assert nearest(con) == EAST


def test_words_that_only_contain_lat_and_lon_are_no_coordinates(con):
    tables(con, "flat, salon")
    assert nearest(con)[0] == "north"


def test_under_haversine_any_two_columns_serve(con):
    tables(con, "a, b")
    assert nearest(con, "metric := 'haversine'") == EAST
    tables(con, "a, lon")
    assert nearest(con, "['lon', 'a'], metric := 'haversine'") == EAST


def test_degrees_under_unknown_names_are_not_scaled_in_silence(con, caplog):
    shops = [("north", 60.10001, 24.00021), ("east", 60.00004, 24.15003), ("far", 63.02345, 24.51234)]
    tables(con, "leveys, pituus", shops=shops)
    assert nearest(con, "metric := 'haversine'") == EAST
    assert nearest(con, "scale := 'auto'")[0] == "north"
    assert "could be degrees" not in caplog.text
    assert nearest(con)[0] == "north"
    assert "could be degrees" in caplog.text and "metric := 'haversine'" in caplog.text


@pytest.mark.parametrize(
    "values", ["20 + i, 30.25 + i", "sin(i), cos(i)", "100 + sin(i), 120 + cos(i)", "40 + sin(i), 200 + cos(i)"]
)
def test_other_pairs_of_numbers_are_not_taken_for_degrees(con, caplog, values):
    con.execute(f"CREATE TABLE t AS FROM (SELECT {values} FROM range(30) t(i)) t(a, b)")
    assert one(con, "max(distance) FROM knn_join('t', 't', features := ['a', 'b'])") == 0
    assert "degrees" not in caplog.text


def test_codes_that_are_numbers_on_one_side_only_can_be_text(con):
    con.execute("CREATE TABLE homes AS SELECT '120a' AS house")
    con.execute("CREATE TABLE shops AS FROM (VALUES ('far', 121), ('near', 120)) t(shop, house)")
    refused(con, f"FROM {JOIN.format('')}", "name 'house' in text")
    assert nearest(con, "text := ['house']")[0] == "near"


def test_the_names_of_either_side_say_that_they_are_degrees(con):
    tables(con, "lat, lon", shop_names="a, b")
    assert nearest(con, "{'lon': 'b', 'lat': 'a'}") == EAST


def test_half_of_a_pair_is_not_compared(con):
    tables(con, '"gps 纬度", gps经度', shop_names="GPS纬度, GPS经度")
    refused(con, f"FROM {JOIN.format('')}", "features := {'gps 纬度': 'GPS纬度', 'gps经度': 'GPS经度'}")
    tables(con, "lat, a", shop_names="lat, b")
    refused(con, f"FROM {JOIN.format('')}", "half", "features")


def test_a_grid_is_not_scaled(con):
    tables(con, "northing, easting", [(4000000, 500000)], GRID)
    assert nearest(con) == ("first", 500)
    tables(con, "y, x", [(0, 0)], [("first", 3, 4), ("b", 60, -50), ("c", -70, 80)])
    assert nearest(con) == ("first", 5)


@pytest.mark.parametrize("names", ["northing, easting", "y, x"])
def test_a_fit_still_scales_a_grid(con, names):
    tables(con, names, shops=GRID)
    con.execute("CALL knn_fit('m', 'shops', label := 'shop', k := 1)")
    assert one(con, "knn_classify(4000000, 500000, 1)") == "b"


def test_x_and_y_of_unlike_spreads_need_a_scale(con):
    tables(con, "y, x", [(4000000, 500000)], GRID)
    refused(con, f"FROM {JOIN.format('')}", "scale := 'none'", "scale := 'zscore'")
    assert nearest(con, "scale := 'none'") == ("first", 500)
    assert nearest(con, "scale := 'zscore'")[0] == "b"


def test_exchanged_coordinates_are_refused(con):
    tables(con, "lat, lon", [(24 + i / 100, 60) for i in range(20)])
    refused(con, f"FROM {JOIN.format('')}", "exchanged", "features := {'lon': 'lat', 'lat': 'lon'}")
    assert one(con, f"max(distance) FROM {JOIN.format(", {'lon': 'lat', 'lat': 'lon'}")}") < 9
    assert one(con, f"min(distance) FROM {JOIN.format(", metric := 'haversine'")}") > 4000


def test_under_twenty_rows_are_not_taken_for_exchanged(con):
    tables(con, "lat, lon", [(24 + i / 100, 60) for i in range(19)])
    assert one(con, f"count_if(distance > 4000) FROM {JOIN.format('')}") == 19


def test_zero_zero_is_a_gap_on_either_side(con, caplog):
    tables(con, "lat, lon", [(0, 0), (0, 1)], [*SHOPS[1:], ("nowhere", 0, 0)])
    assert column(con, f"neighbor_shop FROM {JOIN.format('')}") == [None, "east"]
    assert "the source are at 0, 0" in caplog.text and "the examples are at 0, 0" in caplog.text
    assert column(con, f"neighbor_shop FROM {JOIN.format(", metric := 'haversine'")}") == ["nowhere"] * 2


def test_a_longitude_past_360_is_refused(con):
    tables(con, "lat, lon", [(60, -9999)])
    refused(con, f"FROM {JOIN.format('')}", "-9999", "at most 360", "missing_values")
    assert nearest(con, "missing_values := [-9999]") == (None, None)


def geoparquet(path, rows, crs):
    points = [struct.pack("<BIdd", 1, 1, x, y) for _, y, x in rows]
    described = {"encoding": "WKB", "geometry_types": ["Point"]} | ({"crs": crs} if crs else {})
    geo = json.dumps({"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": described}})
    table = pa.table({path.stem: [name for name, *_ in rows], "geometry": points})
    pq.write_table(table.replace_schema_metadata({"geo": geo}), path)
    return f"'{path}'"


def test_points_are_measured_as_their_crs_says(con, tmp_path):
    home, shop = geoparquet(tmp_path / "home.parquet", [("", 60, 24)], None), tmp_path / "shop.parquet"
    assert one(con, f"neighbor_shop, distance FROM knn_join({home}, {geoparquet(shop, SHOPS, WGS_84)})") == EAST
    others = f"neighbor_shop FROM knn_join('{shop}', '{shop}', ['geometry'], exclude_self := true)"
    assert column(con, others) == ["east", "north", "north"]
    refused(con, f"FROM knn_join({home}, {geoparquet(shop, GRID, UTM)})", "OGC:CRS84", "EPSG:32635", "ST_Transform")
    geoparquet(tmp_path / "home.parquet", [("", 4000000, 500000)], UTM)
    assert one(con, f"neighbor_shop, distance FROM knn_join({home}, '{shop}')") == ("first", 500)


def test_only_points_are_measured(con):
    con.execute("CREATE TABLE homes AS SELECT unnest(['POINT(3 4)', 'POINT EMPTY', NULL])::GEOMETRY AS g")
    con.execute("CREATE TABLE shops AS SELECT 'POINT(0 0)'::GEOMETRY AS g")
    assert column(con, f"distance FROM {JOIN.format('')}") == [5, None, None]
    con.execute("INSERT INTO shops VALUES ('LINESTRING(0 0, 1 1)')")
    refused(con, f"FROM {JOIN.format('')}", "not a point", "ST_Centroid")


@pytest.mark.parametrize("name", ["shops.json", "shops.geojson"])
def test_geojson_is_refused_with_a_way_out(con, tmp_path, name):
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Point", "coordinates": [24, 60]}}
    (tmp_path / name).write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    refused(con, f"FROM knn_join('{tmp_path / name}', '{tmp_path / name}')", "GeoJSON", "GeoParquet")


def test_the_examples_take_their_own_reading(con, tmp_path):
    new, old = tmp_path / "new.csv", tmp_path / "old.csv"
    new.write_text("город\nТверь\n", "utf-8")
    old.write_text("город,n\nТула,1\nТверь,2\n", "cp1251")
    joined = f"knn_join('{new}', '{old}', examples_reading := {{'encoding': 'cp1251'}})"
    assert one(con, f"город, neighbor_город, neighbor_n FROM {joined}") == ("Тверь", "Тверь", 2)


@pytest.mark.parametrize(("rows", "expected"), [("", []), ("a,,\n", [None])])
def test_a_source_with_no_values_has_no_wrong_types(con, tmp_path, rows, expected):
    tables(con, "lat, lon")
    (tmp_path / "homes.csv").write_text("home,lat,lon\n" + rows)
    assert column(con, f"neighbor_shop FROM knn_join('{tmp_path / 'homes.csv'}', 'shops')") == expected


def test_a_column_named_like_a_coordinate_of_the_points_is_not_taken_for_it(con):
    con.execute("CREATE TABLE homes AS SELECT 'POINT(3 4)'::GEOMETRY AS g")
    con.execute("""CREATE TABLE shops AS SELECT 'POINT(0 0)'::GEOMETRY AS g, 70 AS "g.x\"""")
    assert one(con, f'distance, "neighbor_g.x" FROM {JOIN.format("")}') == (5, 70)


def test_zero_zero_is_a_gap_in_numbers_that_are_text_for_their_marks(con):
    tables(con, "lat, lon", [("0", "1")], [("nowhere", "0", "0"), ("unknown", "NA", "NA"), ("far", "3", "4")])
    assert nearest(con, "missing_values := ['NA']")[0] == "far"


@pytest.mark.parametrize(
    "options",
    [
        "features := ['a'], before := {'b': 'a'}",
        "features := ['b'], same := {'a': 'a', 'b': 'a'}",
        "features := ['id'], same := {'b': 'a'}, id := 'a', exclude_self := true",
    ],
)
def test_a_column_of_the_examples_is_not_paired_with_two(con, options):
    tables(con, "a, b, id", [(1, 5, 1)], [("x", 1, 2, 3), ("y", 5, 3, 4)])
    refused(con, f"FROM {JOIN.format(', ' + options)}", "'a' is paired with both 'a' and 'b'")


def test_integers_that_are_text_for_their_marks_are_not_compared_by_spelling(con):
    tables(con, "age, x", [("100", 0)], [(str(age), str(age)) for age in range(18, 98)] * 2 + [("none", "NA")], "age")
    assert nearest(con, "missing_values := ['NA'], scale := 'none'") == ("97", 3)
    phones = [(str(n), f"0401{n:06}") for n in range(0, 90000, 997)]
    tables(con, "phone, x", [("9401000997", 0)], [*phones, ("none", "NA")], "phone")
    assert nearest(con, "missing_values := ['NA']")[0] == "997"
