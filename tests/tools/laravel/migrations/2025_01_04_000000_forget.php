<?php

use Illuminate\Database\Capsule\Manager as DB;

return new class extends Illuminate\Database\Migrations\Migration {
    public $withinTransaction = false;

    public function up()
    {
        DB::statement("create index concurrently customer_email on customer (email)");
        DB::statement("alter table customer drop name");
    }
};
