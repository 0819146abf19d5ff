<?php
if (isset($_GET['random'])) {
    $draws = ['mt_rand' => mt_rand(), 'lcg' => lcg_value(), 'openssl' => bin2hex(openssl_random_pseudo_bytes(9))];
    exit(json_encode($draws));
}
session_start();
$_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
echo 'Hello, ', htmlspecialchars($_SERVER['HTTP_X_PPCE_USER'] ?? ''), '. Visit ', $_SESSION['visits'];
