<?php

use Illuminate\Database\Capsule\Manager as DB;

return new class extends Illuminate\Database\Migrations\Migration {
    public function up()
    {
        DB::statement("create table customer (id int primary key, name text, email text, visits int not null default 0)");
        DB::statement("insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com')");
    }
};
