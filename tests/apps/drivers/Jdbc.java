import java.io.StringWriter;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.concurrent.FutureTask;
import org.postgresql.PGConnection;

/** Uses JDBC as two users in turn, and prints what each step returns. The arguments are their URLs. */
public class Jdbc {
    private static final String NOTES = "SELECT body FROM note WHERE id < ? ORDER BY id";
    private static final String ADD = "INSERT INTO note (patient_id, body) VALUES (?, ?)";
    private static final String ADDED = "DELETE FROM note WHERE id > 3 RETURNING body";

    private interface Step {
        Object run(Jdbc user) throws Exception;
    }

    private interface Action {
        void run() throws SQLException;
    }

    private final Connection db;
    private final int key;
    private final PreparedStatement notes;

    private Jdbc(String url, int key) throws SQLException {
        this.db = DriverManager.getConnection(url);
        this.key = key;
        this.notes = db.prepareStatement(NOTES);
    }

    public static void main(String[] urls) throws Exception {
        List<Jdbc> users = List.of(new Jdbc(urls[0], 1), new Jdbc(urls[1], 2));
        Map<String, Step> steps = new LinkedHashMap<>();
        steps.put("prepare", Jdbc::prepare);
        steps.put("unnamed", user -> user.ask("SELECT body FROM note"));
        steps.put("named", Jdbc::named);
        steps.put("setting", user -> user.ask("SELECT extract(timezone_hour FROM now())"));
        steps.put("refused", user -> outcome(() -> user.add(3 - user.key, "forged")) + "," + user.named());
        steps.put("savepoint", Jdbc::savepoint);
        steps.put("cursor", Jdbc::cursor);
        steps.put("batch", user -> user.batch(user.key));
        steps.put("refused batch", user -> user.batch(3 - user.key));
        steps.put("generated key", Jdbc::generatedKey);
        steps.put("isolation", Jdbc::isolation);
        steps.put("copy", Jdbc::copy);
        steps.put("large", Jdbc::large);
        steps.put("types", Jdbc::types);
        steps.put("metadata", Jdbc::metadata);
        for (Map.Entry<String, Step> step : steps.entrySet()) {
            for (Jdbc user : users) {
                System.out.println(user.key + " " + step.getKey() + ": " + step.getValue().run(user));
            }
        }
        System.out.println("1 cancel: " + users.get(0).cancel());
    }

    private static String outcome(Action action) {
        try {
            action.run();
            return "ok";
        } catch (SQLException error) {
            return error.getSQLState();
        }
    }

    private static List<String> column(ResultSet rows, int position) throws SQLException {
        List<String> values = new ArrayList<>();
        try (rows) {
            while (rows.next()) {
                values.add(rows.getString(position));
            }
        }
        return values;
    }

    private static String text(ResultSet rows, String name) throws SQLException {
        return String.join(",", column(rows, rows.findColumn(name)));
    }

    private String ask(String sql) throws SQLException {
        try (Statement statement = db.createStatement()) {
            return String.join(",", column(statement.executeQuery(sql), 1));
        }
    }

    private void add(int person, String body) throws SQLException {
        try (PreparedStatement statement = db.prepareStatement(ADD)) {
            statement.setInt(1, person);
            statement.setString(2, body);
            statement.executeUpdate();
        }
    }

    /** The driver names a statement at its fifth use. */
    private String prepare() throws SQLException {
        try (Statement statement = db.createStatement()) {
            statement.execute("SET TIME ZONE " + key);
        }
        for (int use = 0; use < 5; use++) {
            named();
        }
        return named();
    }

    private String named() throws SQLException {
        notes.setInt(1, 99);
        return text(notes.executeQuery(), "body");
    }

    private String savepoint() throws SQLException {
        db.setAutoCommit(false);
        add(key, "kept");
        Savepoint before = db.setSavepoint();
        String code = outcome(() -> add(3 - key, "forged"));
        db.rollback(before);
        db.commit();
        db.setAutoCommit(true);
        return code + "," + ask(ADDED);
    }

    private String cursor() throws SQLException {
        db.setAutoCommit(false);
        try (Statement statement = db.createStatement()) {
            statement.setFetchSize(700);
            List<String> people = column(statement.executeQuery("SELECT patient_id FROM reading"), 1);
            return people.size() + "," + String.join(",", new TreeSet<>(people));
        } finally {
            db.setAutoCommit(true);
        }
    }

    /** Inserts 600 rows, of which one is about {@code middle}, and counts those that are committed. */
    private String batch(int middle) throws SQLException {
        db.setAutoCommit(false);
        try (PreparedStatement statement = db.prepareStatement(ADD)) {
            for (int row = 0; row < 600; row++) {
                statement.setInt(1, row == 300 ? middle : key);
                statement.setString(2, "batch");
                statement.addBatch();
            }
            String code = outcome(statement::executeBatch);
            db.setAutoCommit(true);
            return code + "," + ask("WITH gone AS (" + ADDED + ") SELECT count(*) FROM gone");
        }
    }

    private String generatedKey() throws SQLException {
        try (PreparedStatement statement = db.prepareStatement(ADD, Statement.RETURN_GENERATED_KEYS)) {
            statement.setInt(1, key);
            statement.setString(2, "new");
            statement.executeUpdate();
            return ask("DELETE FROM note WHERE id = " + text(statement.getGeneratedKeys(), "id") + " RETURNING body");
        }
    }

    private String isolation() throws SQLException {
        db.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE);
        db.setReadOnly(true);
        db.setAutoCommit(false);
        String result = ask("SHOW transaction_isolation") + "," + named() + "," + outcome(() -> add(key, "new"));
        db.rollback();
        db.setAutoCommit(true);
        db.setReadOnly(false);
        return result;
    }

    private String copy() throws Exception {
        StringWriter copied = new StringWriter();
        db.unwrap(PGConnection.class).getCopyAPI().copyOut("COPY note (body) TO STDOUT", copied);
        return copied.toString().strip();
    }

    private boolean large() throws SQLException {
        byte[] sent = new byte[3 << 20];
        Arrays.fill(sent, (byte) key);
        try (PreparedStatement statement = db.prepareStatement("SELECT ? FROM note")) {
            statement.setBytes(1, sent);
            ResultSet rows = statement.executeQuery();
            return rows.next() && Arrays.equals(sent, rows.getBytes(1)) && !rows.next();
        }
    }

    private String types() throws SQLException {
        try (Statement statement = db.createStatement()) {
            ResultSet rows = statement.executeQuery("SELECT mood, moods FROM reading LIMIT 1");
            rows.next();
            Object[] moods = (Object[]) rows.getArray(2).getArray();
            return rows.getMetaData().getColumnTypeName(1) + "," + rows.getObject(1) + "," + Arrays.toString(moods);
        }
    }

    private String metadata() throws SQLException {
        var catalog = db.getMetaData();
        return String.join(
                ";",
                text(catalog.getTables(null, "public", "%t%", new String[] {"TABLE"}), "TABLE_NAME"),
                text(catalog.getColumns(null, "public", "note", "%"), "COLUMN_NAME"),
                text(catalog.getPrimaryKeys(null, "public", "note"), "COLUMN_NAME"),
                text(catalog.getImportedKeys(null, "public", "attachment"), "PKTABLE_NAME"));
    }

    /** Cancels a statement once a line arrives on standard input. */
    private String cancel() throws Exception {
        try (Statement statement = db.createStatement()) {
            FutureTask<String> code = new FutureTask<>(() -> outcome(() -> statement.execute("SELECT pg_sleep(600)")));
            new Thread(code).start();
            System.in.read();
            statement.cancel();
            return code.get() + "," + named();
        }
    }
}
