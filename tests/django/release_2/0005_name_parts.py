from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("django_comments", "0004_add_object_pk_is_removed_index"),)
    operations = (
        migrations.AddField("comment", "first_name", models.CharField(max_length=50, null=True)),
        migrations.AddField("comment", "last_name", models.CharField(max_length=50, null=True, db_index=True)),
    )
