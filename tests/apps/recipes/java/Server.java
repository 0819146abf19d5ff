import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.security.GeneralSecurityException;
import java.security.SecureRandom;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Random;
import java.util.SplittableRandom;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.Supplier;
import java.util.random.RandomGenerator;
import java.util.stream.Collectors;

/** Greets its user, or shows a number from each generator. */
public class Server {
    static Map<String, Supplier<Object>> generators() throws GeneralSecurityException {
        Map<String, Supplier<Object>> all = new LinkedHashMap<>();
        all.put("Math.random", Math::random);
        all.put("Random", new Random()::nextLong);
        all.put("SplittableRandom", new SplittableRandom()::nextLong);
        all.put("new SplittableRandom", () -> new SplittableRandom().nextLong());
        all.put("ThreadLocalRandom", () -> ThreadLocalRandom.current().nextLong());
        all.put("RandomGenerator", RandomGenerator.getDefault()::nextLong);
        all.put("new RandomGenerator", () -> RandomGenerator.getDefault().nextLong());
        all.put("SHA1PRNG", SecureRandom.getInstance("SHA1PRNG")::nextLong);
        all.put("DRBG", SecureRandom.getInstance("DRBG")::nextLong);
        return all;
    }

    public static void main(String[] arguments) throws Exception {
        Map<String, Supplier<Object>> generators = generators();
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(System.getenv("PORT"))), 0);
        server.createContext("/", exchange -> {
            String draws = generators.entrySet().stream()
                .map(entry -> "\"" + entry.getKey() + "\": \"" + entry.getValue().get() + "\"")
                .collect(Collectors.joining(", ", "{", "}"));
            boolean wantsDraws = "random".equals(exchange.getRequestURI().getQuery());
            byte[] body = (wantsDraws ? draws : "Hello, " + exchange.getRequestHeaders().getFirst("X-Ppce-User")).getBytes();
            exchange.getResponseHeaders().add("Content-Type", "text/plain");
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
            exchange.close();
        });
        server.start();
    }
}
