<?php
// What `artisan migrate` calls, without an application around it.

use Illuminate\Database\Capsule\Manager;
use Illuminate\Database\Migrations\DatabaseMigrationRepository;
use Illuminate\Database\Migrations\Migrator;
use Illuminate\Filesystem\Filesystem;

require 'Illuminate/Database/autoload.php';
require 'Illuminate/Filesystem/autoload.php';

$capsule = new Manager();
$capsule->addConnection(['url' => getenv('DATABASE_URL')]);
$capsule->setAsGlobal();
$connections = $capsule->getDatabaseManager();
$repository = new DatabaseMigrationRepository($connections, 'migrations');
if (!$repository->repositoryExists()) {
    $repository->createRepository();
}
(new Migrator($repository, $connections, new Filesystem()))->run([$argv[1]]);
