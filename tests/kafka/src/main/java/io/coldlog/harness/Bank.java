package io.coldlog.harness;

import java.math.BigDecimal;
import java.sql.SQLException;
import java.util.List;

/** A sample database of three tables with foreign keys. Its balances sum to the same total after every transaction. */
public final class Bank {
    public static final List<String> TABLES = List.of("customers", "accounts", "transfers");
    /** The number of initial accounts, which are never closed. */
    public static final int ACCOUNTS = 200;

    /** The sum of all balances. */
    public static final String TOTAL = ACCOUNTS * 1000 + ".00";

    public static final int CHANGES_PER_TRANSFER = 3;

    private static final String SCHEMA = """
            CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL);
            CREATE TABLE accounts (
              id int PRIMARY KEY, customer int NOT NULL REFERENCES customers, balance numeric(12, 2) NOT NULL);
            CREATE TABLE transfers (
              id uuid PRIMARY KEY DEFAULT gen_random_uuid(), payer int NOT NULL REFERENCES accounts,
              payee int NOT NULL REFERENCES accounts, amount numeric(12, 2) NOT NULL,
              made_at timestamptz(3) NOT NULL DEFAULT now());
            INSERT INTO customers SELECT n, 'customer ' || n FROM generate_series(1, %d) n;
            INSERT INTO accounts SELECT id, id, 1000 FROM customers
            """;

    private Bank() {}

    /** Creates the tables, and the initial customers and accounts. */
    public static void create(Database database) throws SQLException {
        database.execute(SCHEMA.formatted(ACCOUNTS));
    }

    /** Returns the SQL for one transfer. It locks the lower account id first, so that transfers never deadlock. */
    public static String transfer(int payer, int payee, int cents) {
        BigDecimal amount = BigDecimal.valueOf(cents, 2);
        String debit = "UPDATE accounts SET balance = balance - %s WHERE id = %s;".formatted(amount, payer);
        String credit = "UPDATE accounts SET balance = balance + %s WHERE id = %s;".formatted(amount, payee);
        return (payer < payee ? debit + credit : credit + debit)
                + "INSERT INTO transfers (payer, payee, amount) VALUES (%s, %s, %s);".formatted(payer, payee, amount);
    }
}
