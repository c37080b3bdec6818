import java.sql.*;
import java.util.*;

/** Uses a server through JDBC, and prints a line of "topic=answer" for each thing that test_jdbc.py checks. */
public class Client {
    public static void main(String[] arguments) throws SQLException {
        String url = arguments[0], password = arguments[1], prediction = arguments[2];
        try {
            DriverManager.getConnection(url, "me", "guess");
        } catch (SQLException error) {
            print("wrong password", error.getSQLState());
        }
        try (Connection con = DriverManager.getConnection(url, "me", password)) {
            list(con.getMetaData());
            predict(con, prediction);
            repeat(con);
            date(con);
            con.setAutoCommit(false);
            fetch(con);
            write(con);
            try {
                con.createStatement().executeQuery("SELECT * FROM nowhere");
            } catch (SQLException error) {
                print("error", error.getSQLState() + " " + error.getMessage().lines().findFirst().get());
            }
        }
    }

    static void list(DatabaseMetaData catalog) throws SQLException {
        print("schemas", catalog.getSchemas(), "TABLE_SCHEM");
        print("tables", catalog.getTables(null, "main", "%", new String[] {"TABLE"}), "TABLE_NAME");
        print("pattern", catalog.getTables(null, null, "large\\_%", null), "TABLE_NAME", "TABLE_TYPE");
        print("comment", catalog.getTables(null, null, "loans", null), "REMARKS");
        print("columns", catalog.getColumns(null, "main", "loans", "%"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE");
        print("amount", catalog.getColumns(null, null, "loans", "amount"), "COLUMN_SIZE", "COLUMN_DEF", "REMARKS");
        print("primary key", catalog.getPrimaryKeys(null, "archive", "old_loans"), "COLUMN_NAME", "KEY_SEQ");
        print("foreign key", catalog.getImportedKeys(null, "main", "loans"), "FKCOLUMN_NAME", "PKTABLE_NAME");
        print("indexes", catalog.getIndexInfo(null, "main", "loans", false, true), "INDEX_NAME", "COLUMN_NAME");
        print("types", catalog.getTypeInfo(), "TYPE_NAME");
        print("keywords", catalog.getSQLKeywords());
        print("longest name", catalog.getMaxTableNameLength());
    }

    static void predict(Connection con, String prediction) throws SQLException {
        PreparedStatement statement = con.prepareStatement(prediction);
        List<String> labels = new ArrayList<>();
        for (int run = 0; run < 8; run++) {
            statement.setInt(1, run % 2 == 0 ? 42 : 25);
            statement.setDouble(2, run % 2 == 0 ? 34 : 80);
            labels.add(text(statement.executeQuery(), "overdue"));
        }
        print("predictions", String.join(",", labels));
    }

    /** After five runs the driver prepares the statement on the server, and asks for binary values. */
    static void repeat(Connection con) throws SQLException {
        PreparedStatement statement = con.prepareStatement(
            "SELECT ? + 1, 0.1::DOUBLE, -12.50, DATE '2024-02-29', TIMESTAMP '1999-12-31 23:59:58.5', [1, 2], ?");
        Set<String> answers = new HashSet<>();
        for (int run = 0; run < 8; run++) {
            statement.setLong(1, 1L << 40);
            statement.setString(2, "it's");
            ResultSet row = statement.executeQuery();
            row.next();
            answers.add(List.of(row.getLong(1), row.getDouble(2), row.getBigDecimal(3), row.getDate(4),
                row.getTimestamp(5), Arrays.asList((Object[]) row.getArray(6).getArray()), row.getString(7)).toString());
            print("format " + run, ((org.postgresql.PGResultSetMetaData) row.getMetaData()).getFormat(1));
        }
        print("repeated", String.join(" or ", answers));
    }

    /** The driver writes the client's offset after a date. When another parameter changes type, it calls the date text. */
    static void date(Connection con) throws SQLException {
        PreparedStatement statement = con.prepareStatement("SELECT ?::DATE AS day, ?::VARCHAR AS word, ?");
        Set<String> answers = new TreeSet<>();
        for (int run = 0; run < 9; run++) {
            Calendar zone = Calendar.getInstance(TimeZone.getTimeZone(run % 2 == 0 ? "GMT+05:30" : "GMT-08:00"));
            zone.set(2024, Calendar.FEBRUARY, 29);
            statement.setDate(1, new java.sql.Date(zone.getTimeInMillis()), zone);
            statement.setString(2, "2024-02-29 +01");
            statement.setObject(3, run, run < 7 ? Types.INTEGER : Types.BIGINT);
            answers.add(text(statement.executeQuery(), "day", "word"));
        }
        print("date", String.join(" or ", answers));
    }

    static void fetch(Connection con) throws SQLException {
        Statement statement = con.createStatement();
        statement.setFetchSize(100);
        ResultSet rows = statement.executeQuery("FROM range(1000000000000)");
        long sum = 0;
        for (int row = 0; row < 250 && rows.next(); row++) sum += rows.getLong(1);
        rows.close();
        print("fetched", sum);
    }

    static void write(Connection con) throws SQLException {
        PreparedStatement insert = con.prepareStatement("INSERT INTO branches VALUES (?, ?)");
        for (int id = 1; id <= 3; id++) {
            insert.setInt(1, id);
            insert.setString(2, "city " + id);
            insert.addBatch();
        }
        print("batch", Arrays.toString(insert.executeBatch()));
        print("written", con.createStatement().executeQuery("FROM branches ORDER BY id"), "id", "city");
        con.rollback();
        print("rolled back", con.createStatement().executeQuery("SELECT count(*) AS n FROM branches"), "n");
    }

    static String text(ResultSet rows, String... columns) throws SQLException {
        StringJoiner all = new StringJoiner(",");
        while (rows.next()) {
            StringJoiner row = new StringJoiner("|");
            for (String column : columns) row.add(rows.getString(column));
            all.add(row.toString());
        }
        return all.toString();
    }

    static void print(String topic, ResultSet rows, String... columns) throws SQLException {
        print(topic, text(rows, columns));
    }

    static void print(String topic, Object answer) {
        System.out.println(topic + "=" + answer);
    }
}
